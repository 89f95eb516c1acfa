"""ProcessGroup, and the operations that need Python."""
