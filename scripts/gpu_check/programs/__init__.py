"""Programs that the runner starts as ranks. The pack adds `benches/peers/torch_bench.py` to them."""
