"""What follows a failure: whom to blame, the error's text, and who survives."""
