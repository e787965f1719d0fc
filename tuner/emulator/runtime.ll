; What translated kernels call: checked memory access, and the scheduler of their work-items.
; The field order of %State and %Buffer is that of the ctypes structures in machine.py.

%State = type {
  i64, i64, i64, i64,  ; 0 fault, 1 its address, 2 its thread, 3 workgroup
  i64, i64, i64,       ; 4 stamp, 5 where the last work-item waits, 6 the mailbox in use
  i64, i64,            ; 7 LDS bytes, 8 buffer count
  ptr, ptr, ptr,       ; 9 LDS, 10 its last writers, 11 its last readers
  ptr, ptr, ptr, ptr   ; 12 buffers, 13 two mailboxes, 14 coroutine frames, 15 spare memory
}
%Buffer = type {
  i64, i64,            ; 0 bytes, 1 log2 of the element size
  ptr, ptr, ptr        ; 2 data, 3 each element's writer (null: read-only), 4 elements read (or null)
}

define internal ptr @field(ptr %state, i64 %number) alwaysinline {
  %address = getelementptr i64, ptr %state, i64 %number
  ret ptr %address
}
define internal i64 @number(ptr %state, i64 %number) alwaysinline {
  %address = call ptr @field(ptr %state, i64 %number)
  %value = load i64, ptr %address
  ret i64 %value
}
define internal ptr @pointer(ptr %state, i64 %number) alwaysinline {
  %address = call ptr @field(ptr %state, i64 %number)
  %value = load ptr, ptr %address
  ret ptr %value
}
define internal void @set(ptr %state, i64 %number, i64 %value) alwaysinline {
  %address = call ptr @field(ptr %state, i64 %number)
  store i64 %value, ptr %address
  ret void
}

; Keeps the first fault. The access that caused it goes to spare memory.
define ptr @cpu_fault(ptr %state, i64 %code, i64 %address) cold noinline {
  %earlier = call i64 @number(ptr %state, i64 0)
  %first = icmp eq i64 %earlier, 0
  br i1 %first, label %record, label %done
record:
  %stamp = call i64 @number(ptr %state, i64 4)
  %thread = and i64 %stamp, 1023
  call void @set(ptr %state, i64 0, i64 %code)
  call void @set(ptr %state, i64 1, i64 %address)
  call void @set(ptr %state, i64 2, i64 %thread)
  br label %done
done:
  %spare = call ptr @pointer(ptr %state, i64 15)
  ret ptr %spare
}

; A global address is made up: the buffer's number << 40, plus 2^39, plus the offset.
define ptr @cpu_global(ptr %state, i64 %address, i64 %bytes, i64 %alignment, i1 zeroext %writes) {
entry:
  %which = lshr i64 %address, 40
  %count = call i64 @number(ptr %state, i64 8)
  %known = icmp ult i64 %which, %count
  br i1 %known, label %bounds, label %fail
bounds:
  %buffers = call ptr @pointer(ptr %state, i64 12)
  %buffer = getelementptr %Buffer, ptr %buffers, i64 %which
  %low = and i64 %address, 1099511627775
  %offset = sub i64 %low, 549755813888
  %end = add i64 %offset, %bytes
  %size = call i64 @number(ptr %buffer, i64 0)
  %starts = icmp sge i64 %offset, 0
  %ends = icmp sle i64 %end, %size
  %inside = and i1 %starts, %ends
  br i1 %inside, label %aligned, label %fail
aligned:
  %mask = sub i64 %alignment, 1
  %excess = and i64 %offset, %mask
  %fits = icmp eq i64 %excess, 0
  br i1 %fits, label %access, label %fail
access:
  %shift = call i64 @number(ptr %buffer, i64 1)
  %first = lshr i64 %offset, %shift
  %last = lshr i64 %end, %shift
  %writers = call ptr @pointer(ptr %buffer, i64 3)
  %writable = icmp ne ptr %writers, null
  %allowed = icmp eq i1 %writable, %writes
  br i1 %allowed, label %record, label %fail
record:
  br i1 %writes, label %claim, label %read
read:
  %marks = call ptr @pointer(ptr %buffer, i64 4)
  %traced = icmp ne ptr %marks, null
  br i1 %traced, label %mark, label %done
mark:
  %from = getelementptr i8, ptr %marks, i64 %first
  %length = sub i64 %last, %first
  call void @llvm.memset.p0.i64(ptr %from, i8 1, i64 %length, i1 false)
  br label %done
claim:
  %element = phi i64 [%first, %record], [%next, %own]
  %more = icmp ult i64 %element, %last
  br i1 %more, label %free, label %done
free:
  %slot = getelementptr i32, ptr %writers, i64 %element
  %writer = load i32, ptr %slot
  %unwritten = icmp slt i32 %writer, 0
  br i1 %unwritten, label %own, label %fail
own:
  %workgroup = call i64 @number(ptr %state, i64 3)
  %owner = trunc i64 %workgroup to i32
  store i32 %owner, ptr %slot
  %next = add i64 %element, 1
  br label %claim
done:
  %data = call ptr @pointer(ptr %buffer, i64 2)
  %host = getelementptr i8, ptr %data, i64 %offset
  ret ptr %host
fail:
  %code = phi i64 [1, %entry], [1, %bounds], [2, %aligned], [3, %access], [4, %free]
  %spare = call ptr @cpu_fault(ptr %state, i64 %code, i64 %address)
  ret ptr %spare
}

; A buffer load reads zeros outside its descriptor's range. Chips differ on one across the end.
@zeros = internal constant [16 x i8] zeroinitializer
define ptr @cpu_buffer(ptr %state, i64 %base, i64 %wide_range, i32 %narrow_offset, i64 %bytes) {
entry:
  %range = and i64 %wide_range, 4294967295
  %offset = zext i32 %narrow_offset to i64
  %address = add i64 %base, %offset
  %starts = icmp ult i64 %offset, %range
  br i1 %starts, label %started, label %outside
started:
  %end = add i64 %offset, %bytes
  %ends = icmp ule i64 %end, %range
  br i1 %ends, label %inside, label %across
inside:
  %host = call ptr @cpu_global(ptr %state, i64 %address, i64 %bytes, i64 %bytes, i1 zeroext 0)
  ret ptr %host
outside:
  ret ptr @zeros
across:
  %spare = call ptr @cpu_fault(ptr %state, i64 11, i64 %address)
  ret ptr %spare
}

define void @cpu_require_landed(ptr %state, i1 zeroext %in_flight) {
  br i1 %in_flight, label %fail, label %done
fail:
  %spare = call ptr @cpu_fault(ptr %state, i64 12, i64 0)
  br label %done
done:
  ret void
}

; Resumes each lane of a wave once. All must stop at the same place, which is returned.
define internal i64 @advance(ptr %state, ptr %handles, i64 %first, i64 %end, i64 %epoch) {
entry:
  br label %lane
lane:
  %thread = phi i64 [%first, %entry], [%next, %agreed]
  %before = phi i64 [-1, %entry], [%place, %agreed]
  %stamp = or i64 %epoch, %thread
  call void @set(ptr %state, i64 4, i64 %stamp)
  %handle = call ptr @pointer(ptr %handles, i64 %thread)
  call void @llvm.coro.resume(ptr %handle)
  %place = call i64 @number(ptr %state, i64 5)
  %same = icmp eq i64 %place, %before
  %leads = icmp eq i64 %before, -1
  %together = or i1 %same, %leads
  br i1 %together, label %agreed, label %diverged
agreed:
  %next = add i64 %thread, 1
  %more = icmp ult i64 %next, %end
  br i1 %more, label %lane, label %done
diverged:
  %spare = call ptr @cpu_fault(ptr %state, i64 8, i64 0)
  br label %done
done:
  ret i64 %place
}

; Runs workgroups, one wave at a time from barrier to barrier. The low two bits of a place say
; what waits there: 0 the end, 1 a cross-lane operation, 2 a bare barrier, 3 a fenced one.
; A stamp is epoch << 11 | thread, and only a fenced barrier starts a new epoch.
define void @cpu_run(ptr %state, ptr %start, ptr %workgroups, i64 %count, i64 %threads, i64 %wave) {
entry:
  %handles = alloca [1024 x ptr]
  %lds_bytes = call i64 @number(ptr %state, i64 7)
  %shadow_bytes = shl i64 %lds_bytes, 1
  %writers = call ptr @pointer(ptr %state, i64 10)
  %readers = call ptr @pointer(ptr %state, i64 11)
  br label %pick
pick:
  %position = phi i64 [0, %entry], [%following, %finished]
  %any = icmp ult i64 %position, %count
  br i1 %any, label %clear, label %done
clear:
  %workgroup = call i64 @number(ptr %workgroups, i64 %position)
  call void @set(ptr %state, i64 3, i64 %workgroup)
  call void @llvm.memset.p0.i64(ptr %writers, i8 0, i64 %shadow_bytes, i1 false)
  call void @llvm.memset.p0.i64(ptr %readers, i8 0, i64 %shadow_bytes, i1 false)
  br label %create
create:
  %thread = phi i64 [0, %clear], [%next_thread, %create]
  %handle = call ptr %start(ptr %state, i64 %workgroup, i64 %thread)
  %slot = call ptr @field(ptr %handles, i64 %thread)
  store ptr %handle, ptr %slot
  %next_thread = add i64 %thread, 1
  %more_threads = icmp ult i64 %next_thread, %threads
  br i1 %more_threads, label %create, label %run
run:
  %epoch = phi i64 [2048, %create], [%epoch, %exchange], [%epoch, %next_wave], [%later, %release]
  %first = phi i64 [0, %create], [%first, %exchange], [%end, %next_wave], [0, %release]
  %expected = phi i64 [-1, %create], [%expected, %exchange], [%place, %next_wave], [-1, %release]
  %earlier_fault = call i64 @number(ptr %state, i64 0)
  %healthy = icmp eq i64 %earlier_fault, 0
  br i1 %healthy, label %step, label %done
step:
  %wave_end = add i64 %first, %wave
  %end = call i64 @llvm.umin.i64(i64 %wave_end, i64 %threads)
  %place = call i64 @advance(ptr %state, ptr %handles, i64 %first, i64 %end, i64 %epoch)
  %reason = and i64 %place, 3
  %crosses = icmp eq i64 %reason, 1
  br i1 %crosses, label %exchange, label %arrived
exchange:
  %mailbox = call i64 @number(ptr %state, i64 6)
  %other = xor i64 %mailbox, 8192
  call void @set(ptr %state, i64 6, i64 %other)
  br label %run
arrived:
  %same = icmp eq i64 %place, %expected
  %leads = icmp eq i64 %expected, -1
  %together = or i1 %same, %leads
  br i1 %together, label %next_wave, label %diverged
next_wave:
  %more_waves = icmp ult i64 %end, %threads
  br i1 %more_waves, label %run, label %all_arrived
all_arrived:
  %ended = icmp eq i64 %reason, 0
  br i1 %ended, label %finished, label %release
release:
  %fenced = icmp eq i64 %reason, 3
  %increment = select i1 %fenced, i64 2048, i64 0
  %later = add i64 %epoch, %increment
  br label %run
finished:
  %following = add i64 %position, 1
  %fault = call i64 @number(ptr %state, i64 0)
  %clean = icmp eq i64 %fault, 0
  br i1 %clean, label %pick, label %done
diverged:
  %spare = call ptr @cpu_fault(ptr %state, i64 8, i64 0)
  br label %done
done:
  ret void
}

; Lanes post their operands in one mailbox while slower lanes still collect from the other.
define internal ptr @mailbox(ptr %state, i64 %flip) alwaysinline {
  %both = call ptr @pointer(ptr %state, i64 13)
  %current = call i64 @number(ptr %state, i64 6)
  %offset = xor i64 %current, %flip
  %mailbox = getelementptr i8, ptr %both, i64 %offset
  ret ptr %mailbox
}
define void @cpu_post_permute(ptr %state, i32 %lane, i32 %value) {
  %mailbox = call ptr @mailbox(ptr %state, i64 0)
  %slot = getelementptr i32, ptr %mailbox, i32 %lane
  store i32 %value, ptr %slot
  ret void
}
define i32 @cpu_collect_permute(ptr %state, i32 %wanted, i32 %last_lane) {
  %mailbox = call ptr @mailbox(ptr %state, i64 8192)
  %lane = and i32 %wanted, %last_lane
  %slot = getelementptr i32, ptr %mailbox, i32 %lane
  %value = load i32, ptr %slot
  ret i32 %value
}
