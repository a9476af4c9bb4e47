"""Every method on five kinds of stream, for one table."""
