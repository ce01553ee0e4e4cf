"""`fusemm.route`: from a router's logits to the ids and weights that `moe` takes."""
