"""The public names that no step of a chain calls, by the test that covers each.

They are classes, transformations and conversions, or they take concrete arrays only.
"""

import ast
import re
from pathlib import Path

TESTED_ELSEWHERE = {
    "interop/test_legacy.py::test_both_libraries_agree": """
        BCOO BCSR COO CSC CSR JAXSparse empty bcoo_broadcast_in_dim bcoo_concatenate
        bcoo_dot_general bcoo_dot_general_sampled bcoo_dynamic_slice bcoo_extract bcoo_fromdense
        bcoo_gather bcoo_multiply_dense bcoo_multiply_sparse bcoo_reduce_sum bcoo_reshape bcoo_rev
        bcoo_slice bcoo_sort_indices bcoo_squeeze bcoo_sum_duplicates bcoo_todense bcoo_transpose
        bcoo_update_layout bcsr_broadcast_in_dim bcsr_concatenate bcsr_dot_general bcsr_extract
        bcsr_fromdense bcsr_sum_duplicates bcsr_todense coo_fromdense coo_matmat coo_matvec
        coo_todense csr_fromdense csr_matmat csr_matvec csr_todense""",
    "interop/test_legacy.py::test_convolution_takes_the_options_of_lax": """
        bcoo_conv_general_dilated""",
    "interop/test_legacy.py::test_a_dtype_off_the_vendors_path_warns_once": """
        CuSparseEfficiencyWarning backend""",
    "interop/test_display.py::test_spy_draws_a_panel_for_each_element": "spy",
    "interop/test_exchange.py::test_mixed_expressions_stay_sparse": "SparseArray",
    "interop/test_exchange.py::test_optax_on_tree_data_matches_masked_dense_training": """
        tree_data tree_with_data""",
    "interop/test_array_api.py::test_xarray_works_wherever_it_does_on_pydata": "from_numpy",
    "interop/test_files.py::test_round_trip_is_exact": "save load",
    "interop/test_files.py::test_npz_of_pydata": "load_npz",
    "interop/test_files.py::test_save_npz_adds_the_extension": "save_npz",
    "core/test_arrays.py::test_wasteful_layouts_must_be_asked_for": """
        SparseEfficiencyError SparseEfficiencyWarning""",
    "core/test_coloured_jacobians.py::test_any_pattern": "jacfwd jacrev",
    "core/test_devices.py::test_sharded_batches_need_no_communication": "map_shards shard_batch",
    "core/test_devices.py::test_one_matrix_split_by_rows": "split_rows",
    "core/test_distributed.py::test_products_and_sums_match_numpy": "distribute shard_rows",
    "core/test_jax_modes.py::test_a_linearised_function_pairs_every_tangent": "as_tangent",
    "core/test_narrowing.py::test_values_are_widened_before_they_are_summed": "asnumpy",
    "ops/test_bounds.py::test_a_pattern_takes_a_capacity": "Pattern",
    "ops/test_chains.py::test_names_that_need_no_chain": """
        DistributedMatrix RowBlocks broadcast_shapes jacobian unique unique_all unique_counts
        unique_inverse unique_values""",
    "ops/test_contractions.py::test_to_blocks_and_back": "from_blocks to_blocks",
    "ops/test_eigenpairs.py::test_eigenpairs_and_their_gradients": "value_and_grad",
    "ops/test_needed_nse.py::test_the_count_is_exact_and_an_overflow_is_empty": "with_needed_nse",
    "ops/test_numpy_names.py::test_gradients": "grad",
    "ops/test_numpy_names.py::test_scipy_constructors": "issparse",
    "ops/test_operations.py::test_capacity": "CapacityError",
    "ops/test_operations.py::test_random_is_uniform_and_exact": "random",
    "ops/test_pack.py::test_another_matrix_on_the_same_graphs": "PackedBatch pack",
    "ops/test_point_graphs.py::test_a_packed_batch_with_a_box_for_each_graph": """
        edge_vectors knn_graph radius_graph""",
    "ops/test_chosen_cells.py::test_groups": "groupby",
    "interop/test_frames.py::test_a_table_comes_back": "from_table to_table",
    "ops/test_statistics.py::test_quantiles": "nanquantile quantile",
    "ops/test_statistics.py::test_quantiles_under_jit_and_grad": """
        nanmedian nanpercentile percentile""",
    "ops/test_statistics.py::test_histograms": "bincount histogram",
    "ops/test_statistics.py::test_covariances": "corrcoef cov",
    "ops/test_statistics.py::test_the_gradient_of_logsumexp_is_a_softmax": "logsumexp",
    "ops/test_voxels.py::test_batch_axes_and_other_splits": "map_coordinates",
    "ops/test_pydata_names.py::test_can_cast": "can_cast",
    "ops/test_pydata_names.py::test_conversion_to_coordinates": "asCOO as_coo",
    "ops/test_pydata_names.py::test_result_type_follows_jax": "result_type",
    "ops/test_image_networks.py::test_transposed_in_any_geometry": "conv_transpose",
    "project/test_native_modules.py::test_a_module_that_suits_every_gpu_is_used_quietly": """
        show_config""",
    "project/test_stored_by_43a79a0.py::test_leaves_saved_by_position": "unsealed",
    "robustness/test_faults_of_other_libraries.py::test_random_cells_span_a_shape_past_64_bits": """
        random_bcoo""",
    "ops/test_padding.py::test_debug_checks_verify_the_bound_that_ancestry_gives": """
        debug_checks""",
}
NAMES_TESTED_ELSEWHERE = " ".join(TESTED_ELSEWHERE.values()).split()


def words_of(test):
    """Those in the code of a test, and of the functions and tables in its file that it uses."""
    path, name = test.split("::")
    source = (Path(__file__).parents[1] / path).read_text(encoding="utf-8")
    defined = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.Assign):
            defined[getattr(node, "name", None) or ast.unparse(node.targets[0])] = node
    words, pending = set(), [defined.pop(name)]
    while pending:
        words |= set(re.findall(r"\w+", ast.unparse(pending.pop())))
        pending += [defined.pop(word) for word in words & set(defined)]
    return words
