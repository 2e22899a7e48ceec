"""From decoded images to arrays of one size and type."""
