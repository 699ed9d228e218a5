"""Operations that have a numba kernel in `cpu/` and a torch reference. `dispatch` selects one."""
