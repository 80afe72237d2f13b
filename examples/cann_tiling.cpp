// The tiling function of a CANN operator, for a 3 x 3 convolution. It calls the one that Kachel
// generates, and writes the tiling data to standard output:
//
//   kachel plan conv2d --hardware ascend910b --type T=f16 --header conv_tiling.h
//   c++ -I. examples/cann_tiling.cpp -o tiling
//   ./tiling 2 3 40 30 48 > tiling.bin
//   kachel run conv2d --hardware ascend910b --type T=f16 --tiling tiling.bin
//       --size N=2 --size C=3 --size O=40 --size H=30 --size W=48
//
// It has not been built against CANN. There, keep `Conv2dTiling` alone, include
// "register/op_impl_registry.h", and register it: IMPL_OP_OPTILING(Conv2d).Tiling(Conv2dTiling);

#include <cstdio>
#include <cstdlib>

#include "conv_tiling.h"

// Stand-ins for the few parts of CANN that a tiling function uses.
namespace ge {
enum graphStatus { GRAPH_SUCCESS, GRAPH_FAILED };
}
namespace gert {
struct Shape {
    int64_t dims[4];
    int64_t GetDim(size_t axis) const { return dims[axis]; }
};
struct StorageShape {
    Shape shape;
    const Shape &GetStorageShape() const { return shape; }
};
struct TilingContext {
    StorageShape inputs[2];
    conv_tiling_data data;
    uint64_t block_dim, tiling_key;
    size_t workspace;
    const StorageShape *GetInputShape(size_t input) const { return &inputs[input]; }
    template <typename T> T *GetTilingData() { return &data; }
    size_t *GetWorkspaceSizes(size_t) { return &workspace; }
    void SetBlockDim(uint32_t cores) { block_dim = cores; }
    void SetTilingKey(uint64_t key) { tiling_key = key; }
};
}  // namespace gert

static ge::graphStatus Conv2dTiling(gert::TilingContext *context) {
    const gert::Shape &x = context->GetInputShape(0)->GetStorageShape();
    const gert::Shape &w = context->GetInputShape(1)->GetStorageShape();
    conv_tiling_data *data = context->GetTilingData<conv_tiling_data>();
    if (data == nullptr) return ge::GRAPH_FAILED;
    // The arguments are N, C, O, H and W. The kernel's sides are fixed in the header.
    const int status =
        conv_tiling_for(x.GetDim(0), x.GetDim(1), w.GetDim(0), x.GetDim(2), x.GetDim(3), data);
    if (status != 0) return ge::GRAPH_FAILED;
    context->SetBlockDim(data->used_cores);
    context->SetTilingKey(data->tiling_key);
    context->GetWorkspaceSizes(1)[0] = data->workspace_bytes;
    return ge::GRAPH_SUCCESS;
}

int main(int count, char **words) {
    if (count != 6) {
        std::fprintf(stderr, "usage: %s N C O H W > tiling.bin\n", words[0]);
        return 2;
    }
    const auto size = [&](int at) -> int64_t { return std::strtoll(words[at], nullptr, 10); };
    gert::TilingContext context = {};
    context.inputs[0].shape = {{size(1), size(2), size(4), size(5)}};
    context.inputs[1].shape = {{size(3), size(2), 3, 3}};
    if (Conv2dTiling(&context) != ge::GRAPH_SUCCESS) {
        std::fprintf(stderr, "there is no tiling for these shapes\n");
        return 1;
    }
    std::fprintf(stderr, "kernel %d on %d cores\n", int(context.tiling_key), int(context.block_dim));
    return std::fwrite(&context.data, sizeof context.data, 1, stdout) != 1;
}
