"""Running a method on a stream of domains, and counting its errors."""
