"""Search spaces, the study that explores them, confirmation, and the packaging of users' objectives."""
