"""Reading and writing models' folders."""
