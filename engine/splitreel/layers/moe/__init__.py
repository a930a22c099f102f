"""The mixture-of-experts layer that every family uses: its configuration, its routing and its experts."""
