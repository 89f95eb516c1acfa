"""What an array is, whichever library made it."""
