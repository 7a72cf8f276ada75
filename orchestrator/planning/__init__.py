"""From a spec and the nodes' facts to a plan: the ranks to run, and what is in their way."""
