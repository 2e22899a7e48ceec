"""How close generated images are to real ones, and whether a difference is more than luck."""
