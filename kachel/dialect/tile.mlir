// What upstream's dialects cannot say: what a program leaves to the planner, and unrolled code.
irdl.dialect @tile {
  // The size of a tile: a positive multiple of `align`, and `pinned` unless that is 0.
  irdl.operation @size {
    %index = irdl.is index
    %string = irdl.base "#builtin.string"
    %align = irdl.base "#builtin.integer"
    %pinned = irdl.base "#builtin.integer"
    irdl.attributes {"name" = %string, "align" = %align, "pinned" = %pinned}
    irdl.results(size: %index)
  }

  // A buffer that has no place yet, with one operand for each dynamic extent.
  // It goes to the memory level named, or where the planner likes if `level` is empty.
  irdl.operation @buffer {
    %index = irdl.is index
    %memref = irdl.base "!builtin.memref"
    %name = irdl.base "#builtin.string"
    %level = irdl.base "#builtin.string"
    %copies = irdl.base "#builtin.integer"
    irdl.operands(extents: variadic %index)
    irdl.attributes {"name" = %name, "level" = %level, "copies" = %copies}
    irdl.results(buffer: %memref)
  }

  // The ops that follow run for the first `count` of `lanes` values of the result at once.
  irdl.operation @lane {
    %index = irdl.is index
    %lanes = irdl.base "#builtin.integer"
    irdl.operands(count: %index)
    irdl.attributes {"lanes" = %lanes}
    irdl.results(lane: %index)
  }

  // All the lanes of a value, combined with `op`.
  irdl.operation @across {
    %type = irdl.any
    %op = irdl.base "#builtin.string"
    irdl.operands(value: %type)
    irdl.attributes {"op" = %op}
    irdl.results(result: %type)
  }

  // Counts `work`, and now and then looks for Ctrl-C or a fault.
  irdl.operation @poll {
    %work = irdl.base "#builtin.integer"
    irdl.attributes {"work" = %work}
  }
}
