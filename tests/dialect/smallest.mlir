module {
  func.func @"double"(
      %x: memref<8xf32> {kachel.name = "x", kachel.input},
      %y: memref<8xf32> {kachel.name = "y", kachel.output}) {
    %cst = arith.constant 0.0 : f32
    %cst-1 = arith.constant 2.0 : f32
    linalg.generic {indexing_maps = [affine_map<(d0) -> (d0)>], iterator_types = ["parallel"]}
        outs(%y : memref<8xf32>)
        attrs = {kachel.names = ["d0.e0"], kachel.line = 1} {
      ^bb0(%y-1: f32):
      linalg.yield %cst : f32
    }
    linalg.generic {indexing_maps = [affine_map<(d0) -> (d0)>, affine_map<(d0) -> (d0)>], iterator_types = ["parallel"]}
        ins(%x : memref<8xf32>)
        outs(%y : memref<8xf32>)
        attrs = {kachel.names = ["i"], kachel.line = 2} {
      ^bb0(%x-1: f32, %y-2: f32):
      %0 = arith.mulf %x-1, %cst-1 : f32
      linalg.yield %0 : f32
    }
    return
  }
}
