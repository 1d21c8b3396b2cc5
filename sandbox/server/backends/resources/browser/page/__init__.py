"""Working with pages: tabs, actions, dialogs, and waiting for what an action starts."""
