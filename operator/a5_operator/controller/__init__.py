"""The operator: webhook, books and one reconciler for each job."""
