"""Linux: memory files, sockets, processes and forks."""
