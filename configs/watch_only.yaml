# To gain trust first: the default policies decide and are logged, and the run is left as it is.
dry_run: true
