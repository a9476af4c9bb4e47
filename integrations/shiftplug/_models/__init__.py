"""Models from RobustBench, timm, torchvision, Hugging Face, exported files and users' own code."""
