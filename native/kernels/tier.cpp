// Compiled once for each tier, with that tier's instruction set.
//
// Keep standard containers and algorithms out of the kernels: the linker keeps one copy of a template,
// and may pick the one built for a CPU that the host does not have.
#include "kernels/attention.h"
#include "kernels/inputs.h"
#include "kernels/kernels.h"
#include "kernels/product.h"
#include "kernels/quantize.h"
#include "kernels/rowwise.h"

namespace expertmesh::EXPERTMESH_TIER {

extern const Kernels kKernels = {
    .name = EXPERTMESH_TIER_NAME,
    .quantize_panel = quantize_panel,
    .read_row = read_row,
    .prepare = prepare,
    .multiply = multiply,
    .rotate_head = rotate_head,
    .cache_head = cache_head,
    .encode_query = encode_query,
    .attend_segment = attend_segment,
    .merge_segment = merge_segment,
    .rms_norm = rms_norm,
    .swiglu = swiglu,
    .add_fixed_point = add_fixed_point,
    .largest = largest,
    .exponentiate = exponentiate,
};

}  // namespace expertmesh::EXPERTMESH_TIER
