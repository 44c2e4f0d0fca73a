"""Hopper's asynchronous instructions: wgmma, TMA copies, mbarriers and setmaxnreg. `runtime/hopper` runs them."""
