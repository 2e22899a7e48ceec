"""Using the cluster that `ray up` started, from the machine that started it."""
