// Square cooperative matrices of SIDE 8 or 16: f16 factors, f32 sums. Import it first.

enable f16;
enable wgpu_cooperative_matrix;

#if SIDE_16
alias Left = coop_mat16x16<f16, A>;
alias Right = coop_mat16x16<f16, B>;
alias Sums = coop_mat16x16<f32, C>;
#else
alias Left = coop_mat8x8<f16, A>;
alias Right = coop_mat8x8<f16, B>;
alias Sums = coop_mat8x8<f32, C>;
#endif
