//! The part of bandattn.h for inference, which also documents it. A struct starts as zeros, with its
//! `struct_size` set if it has one.
#![allow(non_camel_case_types)]

use std::os::raw::{c_char, c_void};

pub const BANDATTN_VERSION_NUMBER: i32 = 2000;
pub const BANDATTN_OK: i32 = 0;
pub const BANDATTN_BAD_VALUE: i32 = 1;
pub const BANDATTN_BAD_TYPE: i32 = 2;
pub const BANDATTN_UNSUPPORTED: i32 = 3;
pub const BANDATTN_F32: i32 = 1;
pub const BANDATTN_F16: i32 = 2;
pub const BANDATTN_BF16: i32 = 3;
pub const BANDATTN_I32: i32 = 6;
pub const BANDATTN_TOP_LEFT: i32 = 1;
pub const BANDATTN_BOTTOM_RIGHT: i32 = 2;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct bandattn_error {
    pub message: [u8; 512],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct bandattn_tensor {
    pub data: *mut c_void,
    pub dtype: i32,
    pub rank: i32,
    pub shape: [i64; 4],
    pub stride: [i64; 4],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct bandattn_int {
    pub value: i64,
    pub given: i64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct bandattn_real {
    pub value: f64,
    pub given: i64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct bandattn_per_seq {
    pub all: bandattn_int,
    pub each: bandattn_tensor,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct bandattn_band {
    pub struct_size: u32,
    pub causal: i32,
    pub window: i64,
    pub left: bandattn_int,
    pub right: bandattn_int,
    pub sink_tokens: i64,
    pub chunk: i64,
    pub align: i64,
    pub q_offset: bandattn_per_seq,
    pub q_len: bandattn_per_seq,
    pub kv_start: bandattn_per_seq,
    pub kv_len: bandattn_per_seq,
    pub kv_origin: bandattn_per_seq,
    pub key_range: bandattn_tensor,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct bandattn_args {
    pub struct_size: u32,
    pub compute: i32,
    pub q: bandattn_tensor,
    pub k: bandattn_tensor,
    pub v: bandattn_tensor,
    pub out: bandattn_tensor,
    pub lse: bandattn_tensor,
    pub band: *const bandattn_band,
    pub scale: bandattn_real,
    pub softcap: f64,
    pub sinks: bandattn_tensor,
    pub alibi_slopes: bandattn_tensor,
    pub mask: bandattn_tensor,
    pub cu_seqlens_q: bandattn_tensor,
    pub cu_seqlens_k: bandattn_tensor,
    pub block_table: bandattn_tensor,
    pub ring: i32,
    pub invariant: i32,
    pub dropout: f64,
    pub seed: u64,
    pub workspace: *mut c_void,
    pub workspace_size: u64,
    pub mask_scale: bandattn_tensor,
    pub k_format: i32,
    pub v_format: i32,
    pub k_scale: bandattn_tensor,
    pub v_scale: bandattn_tensor,
    pub key_blocks: bandattn_tensor,
    pub block_size: [i64; 2],
    pub should_stop: Option<unsafe extern "C" fn(user: *mut c_void) -> i32>,
    pub user: *mut c_void,
    pub dropout_mask: bandattn_tensor,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct bandattn_append_args {
    pub struct_size: u32,
    pub ring: i32,
    pub k_cache: bandattn_tensor,
    pub v_cache: bandattn_tensor,
    pub k: bandattn_tensor,
    pub v: bandattn_tensor,
    pub at: bandattn_per_seq,
    pub cu_seqlens: bandattn_tensor,
    pub block_table: bandattn_tensor,
    pub k_format: i32,
    pub v_format: i32,
    pub k_scale: bandattn_tensor,
    pub v_scale: bandattn_tensor,
    pub compute_k_scale: i32,
    pub compute_v_scale: i32,
}

extern "C" {
    pub fn bandattn_version_number() -> i32;
    pub fn bandattn_struct_size(name: *const c_char) -> u32;
    pub fn bandattn_set_num_threads(count: i32, error: *mut bandattn_error) -> i32;
    pub fn bandattn_attention(
        context: *const c_void,
        args: *const bandattn_args,
        error: *mut bandattn_error,
    ) -> i32;
    pub fn bandattn_append(
        context: *const c_void,
        args: *const bandattn_append_args,
        error: *mut bandattn_error,
    ) -> i32;
}
