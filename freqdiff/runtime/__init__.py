"""Where trials run: this machine, Ray, and the two launchers."""
