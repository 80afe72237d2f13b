// The two things that a program leaves to the planner. Neither is left after planning.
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
}
