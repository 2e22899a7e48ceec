"""Search spaces, the study, confirmation, and the jobs built from them."""
