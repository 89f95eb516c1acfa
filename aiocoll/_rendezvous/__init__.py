"""How ranks talk before they have links."""
