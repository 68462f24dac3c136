//! The NEON vectors.

use super::vector::{Access, MAX_LANES, Vector, access, float_vectors, transpose_by, vector};
use half::{bf16, f16};
use std::arch::{aarch64::*, asm};

vector!(float32x4_t = [f32; 4], vdupq_n_f32, vaddq_f32, vmulq_f32,
    mul_add: |a, b, c| vfmaq_f32(c, a, b),
    sum: |v| vaddvq_f32(v),
    transpose: |rows| transpose_by!(rows, |a, b| (vzip1q_f32(a, b), vzip2q_f32(a, b))),
);

vector!(float64x2_t = [f64; 2], vdupq_n_f64, vaddq_f64, vmulq_f64,
    mul_add: |a, b, c| vfmaq_f64(c, a, b),
    sum: |v| vaddvq_f64(v),
    transpose: |rows| transpose_by!(rows, |a, b| (vzip1q_f64(a, b), vzip2q_f64(a, b))),
);

access! { float32x4_t, f32, |v, p| vld1q_f32(p), vst1q_f32(p, v) }
access! { float64x2_t, f64, |v, p| vld1q_f64(p), vst1q_f64(p, v) }

// Every 64-bit Arm CPU has these two conversions, with or without half-precision arithmetic.
access! { float32x4_t, f16,
    |v, p| {
        let wide: float32x4_t;
        asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) wide, in(vreg) vld1_u16(p.cast()), options(pure, nomem, nostack));
        wide
    },
    {
        let narrow: uint16x4_t;
        asm!("fcvtn {0:v}.4h, {1:v}.4s", lateout(vreg) narrow, in(vreg) v, options(pure, nomem, nostack));
        vst1_u16(p.cast(), narrow)
    },
}

// Ties go to even. A NaN is set aside, as rounding could carry it into infinity or zero.
access! { float32x4_t, bf16,
    |v, p| vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(p.cast()))),
    {
        let bits = vreinterpretq_u32_f32(v);
        let odd = vandq_u32(vshrq_n_u32::<16>(bits), vdupq_n_u32(1));
        let rounded = vaddq_u32(vaddq_u32(bits, vdupq_n_u32(0x7fff)), odd);
        let chosen = vbslq_u32(vceqq_f32(v, v), rounded, vorrq_u32(bits, vdupq_n_u32(0x40_0000)));
        vst1_u16(p.cast(), vshrn_n_u32::<16>(chosen))
    },
}

float_vectors! { |a, b, then, otherwise|
    float32x4_t: vminq_f32, vmaxq_f32, vabsq_f32(a),
        vbslq_f32(vornq_u32(vcgtq_f32(a, b), vceqq_f32(a, a)), then, otherwise);
    float64x2_t: vminq_f64, vmaxq_f64, vabsq_f64(a),
        vbslq_f64(vornq_u64(vcgtq_f64(a, b), vceqq_f64(a, a)), then, otherwise);
}
