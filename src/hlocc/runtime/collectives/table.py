"""The table through which a program reaches its device. `team.py` and `ranks.py` each fill it in their own way.

A device has a site for each exchange of the program. A site starts with the address of

    i32 run(ptr %site, ptr %sent, ptr %received)

and the rest of it is that function's own.
"""

from __future__ import annotations

from ctypes import c_int32, c_void_p

from hlocc.llvm.template import structure

Device = structure(
    "DeviceTable",
    stop=c_int32,  # once it is not 0, the program returns it as soon as it can
    number=c_int32,
    sites=c_void_p,  # a pointer for each exchange
)

# Statuses, beside the runtime's.
STOPPED, STUCK, NO_THREAD, PART_OF_TEAM = (-(1 << 31) + 16 + n for n in range(4))
FAILURES = {
    STOPPED: "another device failed",
    STUCK: "a device waits at a collective that the others of its group never reach",
    NO_THREAD: "the system will not start a thread for each device",
    PART_OF_TEAM: "the devices can only run all together",
}

SOURCE = """
define i32 @hlocc_exchange(ptr %call, i64 %number, ptr %sent, ptr %received) {
  %device = load ptr, ptr Call(%call).device
  %sites = load ptr, ptr DeviceTable(%device).sites
  %slot = getelementptr ptr, ptr %sites, i64 %number
  %site = load ptr, ptr %slot
  %run = load ptr, ptr %site
  %status = call i32 %run(ptr %site, ptr %sent, ptr %received)
  ret i32 %status
}

define i32 @hlocc_device_number(ptr %call) {
  %device = load ptr, ptr Call(%call).device
  %number = load i32, ptr DeviceTable(%device).number
  ret i32 %number
}

define internal i32 @device_stop(ptr %call) {
  %device = load ptr, ptr Call(%call).device
  %is_alone = icmp eq ptr %device, null
  br i1 %is_alone, label %go_on, label %look
look:
  %status = load atomic i32, ptr DeviceTable(%device).stop monotonic, align 4
  ret i32 %status
go_on:
  ret i32 0
}
"""
