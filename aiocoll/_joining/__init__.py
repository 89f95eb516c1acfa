"""How the ranks of a new world find each other and connect."""
