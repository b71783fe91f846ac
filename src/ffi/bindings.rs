//! Made from c_headers/gpufence.h by bindgen 0.60.1. Do not edit: change the header and run `make bindings`.

#![allow(dead_code, non_camel_case_types, unused_imports)]

use libc::pid_t;

unsafe extern "C" {
    pub fn gpufence_free(text: *mut libc::c_char);
}
unsafe extern "C" {
    pub fn gpufence_inventory_json() -> *mut libc::c_char;
}
unsafe extern "C" {
    pub fn gpufence_elim_record(lsf_resources: *const libc::c_char) -> *mut libc::c_char;
}
pub type gpufence_pbs_describe = ::std::option::Option<
    unsafe extern "C" fn(context: *mut libc::c_void, vnode: *const libc::c_char) -> *const libc::c_char,
>;
#[repr(C)]
pub struct gpufence_pbs_event {
    pub input_file: *const libc::c_char,
    pub mom_home: *const libc::c_char,
    pub vnodes: *const libc::c_char,
    pub parent: pid_t,
    pub describe: gpufence_pbs_describe,
    pub context: *mut libc::c_void,
}
unsafe extern "C" {
    pub fn gpufence_pbs_handle(event: *const gpufence_pbs_event) -> *mut libc::c_char;
}
unsafe extern "C" {
    pub fn gpufence_pbs_reply(
        event: *const gpufence_pbs_event,
        output_file: *const libc::c_char,
    ) -> *mut libc::c_char;
}
