"""What `compare` reports: its rows, its choice at each size, and its table, sentence and plot."""
