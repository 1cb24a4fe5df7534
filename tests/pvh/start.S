/* From the PVH entry to guest_main() in ring 3, where a nested KVM runs at full speed. */
#define MAPPED_GIB 8
#define USER_TABLE 0x27 /* present, writable, user, accessed */
#define USER_HUGE_PAGE 0xe7
#define TSS_BYTES (104 + 8192 + 1)

	.section .note.pvh, "a", @note
	.balign 4
	.long 4, 4, 18
	.asciz "Xen"
	.long _start

	.text
	.code32
	.globl _start
_start:
	movl $directories + USER_TABLE, %eax
	xorl %ecx, %ecx
1:	movl %eax, pointers(, %ecx, 8)
	addl $4096, %eax
	incl %ecx
	cmpl $MAPPED_GIB, %ecx
	jne 1b
	movl $pointers + USER_TABLE, root

	movl $tss, %eax
	movw %ax, tss_descriptor + 2
	shrl $16, %eax
	movb %al, tss_descriptor + 4
	lgdt gdt_pointer
	movl $0x20, %eax /* PAE */
	movl %eax, %cr4
	movl $root, %eax
	movl %eax, %cr3
	movl $0xc0000080, %ecx /* EFER */
	rdmsr
	orl $0x100, %eax
	wrmsr
	movl $0x80000031, %eax
	movl %eax, %cr0
	ljmp $8, $2f

	.code64
2:	movl $16, %eax
	movl %eax, %ss
	movl $40, %eax
	ltr %ax
	movb $0xff, %al /* there is no handler, so both PICs are masked */
	outb %al, $0x21
	outb %al, $0xa1
	movl $stack_end, %esp
	pushq $24 + 3
	pushq $stack_end - 8
	pushq $0x3202 /* I/O is allowed; with interrupts on, KVM faults asynchronously */
	pushq $32 + 3
	pushq $guest_main
	iretq

	.data
	.balign 4096
root:	.fill 4096
pointers:
	.fill 4096
directories:
	.set page, 0
	.rept MAPPED_GIB * 512
	.quad (page << 21) + USER_HUGE_PAGE
	.set page, page + 1
	.endr
	.fill 4096
stack_end:
gdt:	.quad 0, 0x00af9b000000ffff, 0x00cf93000000ffff, 0x00cff3000000ffff, 0x00affb000000ffff
tss_descriptor:
	.quad 0x0000890000000000 + TSS_BYTES - 1, 0
gdt_pointer:
	.word gdt_pointer - gdt - 1
	.long gdt
	.balign 16
tss:	.fill 102
	.word 104 /* where the bitmap of ports starts; all are open */
	.fill 8192
	.byte 0xff
