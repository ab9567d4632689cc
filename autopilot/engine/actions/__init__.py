"""The actions: what a policy can do about a finding."""
