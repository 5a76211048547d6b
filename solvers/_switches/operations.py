"""What is known of each of JAX's primitives. One that is not listed is taken to be opaque."""

import enum


class Smoothness(enum.Enum):
    LINEAR = enum.auto()
    """Moves or adds the entries of its operands."""
    POLYNOMIAL = enum.auto()
    """Multiplies operands together, or picks entries by an index."""
    SMOOTH = enum.auto()
    """Nonlinear, and smooth except at its poles."""
    SWITCH = enum.auto()
    """Jumps or has a kink, at places that a `Rule` knows."""
    ROUGH = enum.auto()
    """Has a derivative, but may jump or have a kink at places that no rule knows."""
    DISCRETE = enum.auto()
    """Takes no real numbers, or gives no result that varies with them."""
    CALL = enum.auto()
    """Holds a jaxpr, which is opened."""
    OPAQUE = enum.auto()
    """Runs code that cannot be seen, and may have no derivative."""


_NAMES = {
    Smoothness.LINEAR: """
        add add_any broadcast_in_dim broadcast_to complex concatenate conj convert_element_type copy
        cumsum device_put fft imag layout_constraint name neg optimization_barrier pad pvary real
        reduce_sum reduce_window_sum relayout reshape reshard rev sharding_constraint slice split
        squeeze stack stage stop_gradient sub tile transpose unstack with_memory_space_constraint
        xla_metadata_value
    """,
    Smoothness.POLYNOMIAL: """
        conv_general_dilated cumprod dot_general dot_general_ext dynamic_slice dynamic_update_slice
        fma fmuladd gather mul one_minus_square polynomial ragged_dot_general reduce_prod scatter
        scatter-add scatter-mul scatter-sub select_if_vmap select_n square symmetric_product
    """,
    Smoothness.SMOOTH: """
        acos acosh acospi asin asinh asinpi atan atanh atanpi bessel_i0e bessel_i1e cbrt cholesky
        cos cosh cospi cumlogsumexp digamma div erf erf_inv erfc exp exp2 exp2m1 expm1 igamma
        igammac integer_pow lgamma log log1p log2 log2p1 logistic polygamma pow rsqrt sin sinh sinpi
        sqrt tan tanh tanpi triangular_solve tridiagonal_solve
    """,
    Smoothness.SWITCH: """
        abs argmax argmin atan2 ceil clamp cummax cummin eq floor ge gt le lt max min ne reduce_max
        reduce_min reduce_window_max reduce_window_min rem round sign sort top_k
    """,
    Smoothness.ROUGH: """
        approx_top_k atan2pi bitcast_convert_type custom_linear_solve eigh eq_to le_to lt_to lu qr
        reduce_precision scatter-max scatter-min select_and_gather_add select_and_scatter_add svd
    """,
    Smoothness.DISCRETE: """
        after_all and axis_index clz create_token dce_sink debug_callback debug_print dim_as_value
        dimension_size empty empty2 from_edtype inspect_sharding iota iota_2x32_shape is_finite
        lu_pivots_to_permutation mulhi not or philox2x32 philox4x32 platform_index population_count
        random_bits random_clone random_fold_in random_seed random_split random_unwrap random_wrap
        raw_bits reduce_and reduce_or reduce_xor rng_bit_generator shape_assertion shift_left
        shift_right_arithmetic shift_right_logical threefry2x32 threefry4x32 to_edtype unvmap_all
        unvmap_any unvmap_max xor zeros_like
    """,
    Smoothness.CALL: """
        call call_hi_primitive closed_call composite cond custom_jvp_call custom_vjp_call eval_jaxpr
        jit remat2 scan while xla_metadata_call
    """,
    Smoothness.OPAQUE: """
        accum_grad_in_ref addupdate all_gather all_gather_invariant all_gather_reduced all_to_all
        announce_jaxpr box_get box_set call_exported call_hi_primitive_linearized check
        cholesky_update core_map create_linear cudnn_fusion custom_jvp_call_jaxpr custom_lin
        custom_partitioning custom_vmap_call dot_product_attention_bwd
        dot_product_attention_bwd_wrapper dot_product_attention_fp8_bwd
        dot_product_attention_fp8_bwd_wrapper dot_product_attention_fp8_fwd
        dot_product_attention_fp8_fwd_wrapper dot_product_attention_fwd
        dot_product_attention_fwd_wrapper dynamic_update_slice_async eig empty_ref ffi_call free_ref
        freeze geqp3 geqrf get hessenberg householder_product igamma_grad_a io_callback linear_call
        log_extend log_read maybe_set new_box new_log new_ref nextafter noinline nonbatchable
        nondifferentiable_backward nontraceable ormqr pbroadcast pbroadcast_dynamic pin pmax
        pmax_scatter pmin pmin_scatter ppermute precv preduced psend psum psum_invariant
        pure_callback pxor ragged_all_to_all random_gamma random_gamma_grad random_poisson reduce
        reduce_scatter reduce_window reduced_vary_cast reduced_vary_cast_p
        regularized_incomplete_beta remat_opt rng_uniform run_state scaled_dot scaled_matmul
        scaled_matmul_wrapper schur select_and_scatter shard_map swap tie tridiagonal unpin
        unreachable unreduced_pmax unreduced_pmin unreduced_psum unreduced_reduce_scatter
        vary_unreduced_cast vary_unreduced_cast_p vprim zeta
        all_gather_done all_gather_reduced_start all_gather_start all_to_all_done all_to_all_start
        dynamic_update_slice_async_done dynamic_update_slice_async_start pbroadcast_done
        pbroadcast_start ppermute_done ppermute_start psum_done psum_invariant_start psum_start
        reduce_scatter_done reduce_scatter_start unreduced_psum_start unreduced_reduce_scatter_start
    """,
}
CLASSES = {name: smoothness for smoothness, names in _NAMES.items() for name in names.split()}


def smoothness_of(primitive: str) -> Smoothness:
    return CLASSES.get(primitive, Smoothness.OPAQUE)
