"""What lies behind `expert_parallel_moe`: a meeting of the ranks, their messages, and the layer that sends those."""
