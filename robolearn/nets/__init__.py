"""Networks, and the policy that runs them."""
