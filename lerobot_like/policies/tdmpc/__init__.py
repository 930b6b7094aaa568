"""TD-MPC (Hansen et al., 2022), with the changes of FOWM (Feng et al., 2023) that let it learn offline."""
