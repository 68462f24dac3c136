// Philox4x32-10: the four words of the block at `position`.

//# any
FN void philox(u32* words, u64 key, u64 stream, u64 position) {
    u32 a = (u32)position, b = (u32)(position >> 32), c = (u32)stream, d = (u32)(stream >> 32);
    u32 low = (u32)key, high = (u32)(key >> 32);
    for (int pass = 0; pass < 10; pass++) {
        u64 first = (u64)a * 0xD2511F53u, second = (u64)c * 0xCD9E8D57u;
        a = (u32)(second >> 32) ^ b ^ low;
        b = (u32)second;
        c = (u32)(first >> 32) ^ d ^ high;
        d = (u32)first;
        low += 0x9E3779B9u;
        high += 0xBB67AE85u;
    }
    words[0] = a;
    words[1] = b;
    words[2] = c;
    words[3] = d;
}
