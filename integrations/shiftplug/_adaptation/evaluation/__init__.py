"""Playing a stream of domains to a method, and counting its errors."""
