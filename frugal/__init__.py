"""FrugalFoE: whom to ask next, as a shortest path, and the price of loss that meets a policy."""
