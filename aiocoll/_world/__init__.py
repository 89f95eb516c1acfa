"""One rank of one world: how it joins, runs and ends."""
