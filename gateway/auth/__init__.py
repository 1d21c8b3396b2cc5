"""Who may connect, and what they may do: tokens, tickets and admission."""
