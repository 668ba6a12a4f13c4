#version 450
// Copies items between two sets of strides, and converts them. After a change, rebuild it with
//     glslangValidator --target-env vulkan1.2 -g -o items.spv items.comp
// It converts with 32-bit integers alone, so every device rounds as NumPy does, whichever number
// types it has.
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_16bit_storage : require

const uint BOOL = 0, SIGNED = 1, UNSIGNED = 2, FLOAT = 3;

layout(local_size_x_id = 0, local_size_y_id = 1) in;
layout(constant_id = 2) const uint RANK = 6;
// How many items an invocation copies, along the last axis but one.
layout(constant_id = 3) const uint ROWS = 1;
// Each type's size in bytes, its kind and, if it is a float, the bits of its fraction.
layout(constant_id = 4) const int FROM_BYTES = 4;
layout(constant_id = 5) const uint FROM_KIND = UNSIGNED;
layout(constant_id = 6) const int FROM_FRACTION = 0;
layout(constant_id = 7) const int TO_BYTES = 4;
layout(constant_id = 8) const uint TO_KIND = UNSIGNED;
layout(constant_id = 9) const int TO_FRACTION = 0;

layout(binding = 0) readonly buffer From1 { uint8_t from1[]; };
layout(binding = 0) readonly buffer From2 { uint16_t from2[]; };
layout(binding = 0) readonly buffer From4 { uint from4[]; };
layout(binding = 0) readonly buffer From8 { uvec2 from8[]; };
layout(binding = 1) writeonly buffer To1 { uint8_t to1[]; };
layout(binding = 1) writeonly buffer To2 { uint16_t to2[]; };
layout(binding = 1) writeonly buffer To4 { uint to4[]; };
layout(binding = 1) writeonly buffer To8 { uvec2 to8[]; };
// In items, with the fastest axis first. Each pair is the source's and the target's.
layout(push_constant) uniform Layout { uvec2 first; uvec2 strides[6]; uint sizes[6]; };

// A uvec2 is a number of 64 bits, with the low word first.
const uvec2 ZERO = uvec2(0), ONE = uvec2(1, 0);

uvec2 left(uvec2 n, int by) {
    if (by >= 32) return uvec2(0, by < 64 ? n.x << by - 32 : 0);
    return by == 0 ? n : uvec2(n.x << by, n.y << by | n.x >> 32 - by);
}

uvec2 right(uvec2 n, int by) {
    if (by >= 32) return uvec2(by < 64 ? n.y >> by - 32 : 0, 0);
    return by == 0 ? n : uvec2(n.x >> by | n.y << 32 - by, n.y >> by);
}

uvec2 lowest(uvec2 n, int bits) { return n & ~left(~ZERO, bits); }
uvec2 plus(uvec2 a, uvec2 b) { return a + b + uvec2(0, a.x + b.x < a.x); }
uvec2 negated(uvec2 n) { return plus(~n, ONE); }

uvec2 rounded_right(uvec2 n, int by) {  // to the nearest, and a tie to the even one
    uvec2 kept = right(n, by);
    bool is_half = (right(n, by - 1).x & 1) != 0;
    return is_half && (lowest(n, by - 1) != ZERO || (kept.x & 1) != 0) ? plus(kept, ONE) : kept;
}

// It stands for digits * 2^power. One that is not finite is a NaN if it has any digits.
struct Number { bool is_negative; bool is_finite; uvec2 digits; int power; };

int top_exponent(int bytes, int fraction) { return (1 << 8 * bytes - 1 - fraction) - 1; }

Number decoded(uvec2 bits) {
    if (FROM_KIND == BOOL) return Number(false, true, uvec2(bits != ZERO, 0), 0);
    bool is_negative = FROM_KIND != UNSIGNED && right(bits, 8 * FROM_BYTES - 1) != ZERO;
    if (FROM_KIND != FLOAT)
        return Number(is_negative, true, is_negative ? lowest(negated(bits), 8 * FROM_BYTES) : bits, 0);
    int top = top_exponent(FROM_BYTES, FROM_FRACTION);
    int exponent = int(right(bits, FROM_FRACTION).x) & top;
    uvec2 digits = lowest(bits, FROM_FRACTION);
    if (exponent != 0 && exponent != top) digits |= left(ONE, FROM_FRACTION);
    return Number(is_negative, exponent != top, digits, max(exponent, 1) - top / 2 - FROM_FRACTION);
}

uvec2 float_magnitude(Number n) {
    int top = top_exponent(TO_BYTES, TO_FRACTION);
    uvec2 infinity = left(uvec2(top, 0), TO_FRACTION);
    if (!n.is_finite) return infinity | (n.digits == ZERO ? ZERO : left(ONE, TO_FRACTION - 1));
    if (n.digits == ZERO) return ZERO;
    int highest = n.digits.y != 0 ? 32 + findMSB(n.digits.y) : findMSB(n.digits.x);
    int exponent = max(highest + n.power + top / 2, 1);
    if (exponent >= top) return infinity;
    int excess = exponent - top / 2 - TO_FRACTION - n.power;
    uvec2 digits = excess > 0 ? rounded_right(n.digits, excess) : left(n.digits, -excess);
    // The leading digit adds the last 1 to the exponent, and rounding may carry another into it.
    return plus(left(uvec2(exponent - 1, 0), TO_FRACTION), digits);
}

uvec2 encoded(Number n) {
    if (TO_KIND == BOOL) return uvec2(n.digits != ZERO || !n.is_finite, 0);
    if (TO_KIND == FLOAT)
        return float_magnitude(n) | left(uvec2(n.is_negative, 0), 8 * TO_BYTES - 1);
    uvec2 whole = n.power > 0 ? left(n.digits, n.power) : right(n.digits, -n.power);
    return n.is_negative ? negated(whole) : whole;
}

void copy(uvec2 at) {
    uvec2 bits = ZERO;
    if (FROM_BYTES == 1) bits.x = uint(from1[at.x]);
    if (FROM_BYTES == 2) bits.x = uint(from2[at.x]);
    if (FROM_BYTES == 4) bits.x = from4[at.x];
    if (FROM_BYTES == 8) bits = from8[at.x];
    if (FROM_BYTES != TO_BYTES || FROM_KIND != TO_KIND || FROM_FRACTION != TO_FRACTION)
        bits = encoded(decoded(bits));
    if (TO_BYTES == 1) to1[at.y] = uint8_t(bits.x);
    if (TO_BYTES == 2) to2[at.y] = uint16_t(bits.x);
    if (TO_BYTES == 4) to4[at.y] = bits.x;
    if (TO_BYTES == 8) to8[at.y] = bits;
}

void main() {
    // A dispatch is limited along each axis, so the workgroups are simply counted.
    uint tile = gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x;
    // Mesa gets a choice between two constant vectors wrong, so each number is chosen alone.
    uvec2 along = uvec2(RANK == 1 ? 1u : 0u, RANK == 1 ? 0u : 1u);
    uvec2 step = gl_WorkGroupSize.xy * along, extent = gl_WorkGroupSize.xy + step * (ROWS - 1);
    uvec2 size = uvec2(sizes[0], sizes[1]), tiles = (size + extent - 1) / extent;
    uint rest = tile / tiles.x;
    uvec2 place = uvec2(tile - rest * tiles.x, 0), at = first;
    for (uint axis = 1; axis < RANK; axis++) {
        uint count = axis == 1 ? tiles.y : sizes[axis], outer = rest / count;
        if (axis == 1) place.y = rest - outer * count;
        else at += strides[axis] * (rest - outer * count);
        rest = outer;
    }
    if (rest != 0) return;
    place = place * extent + gl_LocalInvocationID.xy;
    for (uint row = 0; row < ROWS; row++, place += step)
        if (all(lessThan(place, size))) copy(at + strides[0] * place.x + strides[1] * place.y);
}
