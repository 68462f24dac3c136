// Matrices that are dense down their columns, to ones that are dense along their rows.

//# transpose
// A group moves 64 by 64 elements. A row of the tile is padded, so that a column lies in all banks.
KERNEL(GLOBAL $T* to, ix to_at, ix to_outer, ix to_row, IN($T, from), ix from_outer, ix from_column, ix tiles, ix rows,
       ix columns) {
    SHARED $T tile[64][64 + 4 / sizeof($T)];
    ix down = (rows + 63) / 64, across = (columns + 63) / 64;
    u32 lane = THREAD % 64, line = THREAD / 64;
    for (ix at = GROUP; at < tiles; at += GROUPS) {
        ix which = at / across / down, top = at / across % down * 64, side = at % across * 64;
        TIMES(u, 16) {
            ix row = top + lane, column = side + line + 4 * u;
            if (row < rows && column < columns) tile[line + 4 * u][lane] = AT(from, which * from_outer + column * from_column + row);
        }
        SYNC();
        TIMES(u, 16) {
            ix row = top + line + 4 * u, column = side + lane;
            if (row < rows && column < columns) AT(to, which * to_outer + row * to_row + column) = tile[lane][line + 4 * u];
        }
        SYNC();
    }
}
