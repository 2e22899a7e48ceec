"""Search spaces, the study that explores them, and the confirmation of its candidate."""
