"""Running trials on this machine or a Ray cluster, in Tune's actors or under Ray Train."""
