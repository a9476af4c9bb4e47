"""Works out what a path holds: its images, their labels, and its splits and domains."""
