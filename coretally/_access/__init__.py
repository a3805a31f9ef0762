"""Give sites, stages and subscribers their logins and rights on the broker."""
