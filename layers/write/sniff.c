#include "layers/write/sniff.h"

#include <elf.h>
#include <stdlib.h>
#include <zstd.h>

#include "support/bytes.h"
#include "support/error.h"

#define MAGIC(bytes) bytes, sizeof(bytes) - 1
#define PIPE_FROM(command) "decompress it into a pipe: " command " FILE | layerfs import - TAG"
#define USE_BACKEND_FILE "import the file of the guest's memory-backend-file instead"
#define UNPACK "unpack it and import the directory"
#define ADD_AS_DISK                                                                                \
	"convert it with qemu-img convert -O raw, and pass it with --add disks/NAME=FILE"
#define USE_FLAT_DUMP "convert it to a flat image first"

static const struct {
	const char *magic;
	size_t len;
	const char *what, *fix;
} formats[] = {
	{ MAGIC("\x1f\x8b\x08"), "compressed with gzip", PIPE_FROM("gzip -dc") },
	{ MAGIC("\x1f\x9d\x90"), "compressed with compress", PIPE_FROM("gzip -dc") },
	{ MAGIC("\xfd"
		"7zXZ\0"),
	  "compressed with xz", PIPE_FROM("xz -dc") },
	{ MAGIC("\x04\x22\x4d\x18"), "compressed with lz4", PIPE_FROM("lz4 -dc") },
	{ MAGIC("\x02\x21\x4c\x18"), "compressed with lz4", PIPE_FROM("lz4 -dc") },
	{ MAGIC("\x89LZO\0"), "compressed with lzop", PIPE_FROM("lzop -dc") },
	{ MAGIC("LZIP\x01"), "compressed with lzip", PIPE_FROM("lzip -dc") },
	{ MAGIC("\xff\x06\0\0sNaPpY"), "compressed with snappy", "decompress it first" },
	{ MAGIC("PK\x03\x04"), "a compressed zip archive", PIPE_FROM("unzip -p") },
	{ MAGIC("7z\xbc\xaf\x27\x1c"), "a compressed 7z archive", PIPE_FROM("7z x -so") },
	{ MAGIC("Rar!\x1a\x07"), "a compressed rar archive", UNPACK },
	{ MAGIC("070701"), "a cpio archive", UNPACK },
	{ MAGIC("070702"), "a cpio archive", UNPACK },
	{ MAGIC("070707"), "a cpio archive", UNPACK },
	{ MAGIC("!<arch>\n"), "an ar archive", UNPACK },
	{ MAGIC("hsqs"), "a squashfs archive", UNPACK },
	{ MAGIC("QFI\xfb"), "a qcow2 disk image", ADD_AS_DISK },
	{ MAGIC("QED\0"), "a QED disk image", ADD_AS_DISK },
	{ MAGIC("KDMV"), "a VMDK disk image", ADD_AS_DISK },
	{ MAGIC("# Disk DescriptorFile"), "a VMDK disk image", ADD_AS_DISK },
	{ MAGIC("vhdxfile"), "a VHDX disk image", ADD_AS_DISK },
	{ MAGIC("conectix"), "a VHD disk image", ADD_AS_DISK },
	{ MAGIC("WithoutFreeSpace"), "a Parallels disk image", ADD_AS_DISK },
	{ MAGIC("WithouFreSpacExt"), "a Parallels disk image", ADD_AS_DISK },
	{ MAGIC("LUKS\xba\xbe"), "an encrypted LUKS volume", "decrypt it first" },
	{ MAGIC("age-encryption.org/"), "encrypted with age", "decrypt it first" },
	{ MAGIC("version https://git-lfs"), "a Git LFS pointer", "fetch it with git lfs pull" },
	{ MAGIC("EMiL\x01\0\0\0"), "a LiME dump", USE_FLAT_DUMP },
	{ MAGIC("PAGEDU"), "a Windows crash dump", USE_FLAT_DUMP },
	{ MAGIC("QEVM"), "a QEMU migration stream", USE_BACKEND_FILE },
	{ MAGIC("LibvirtQemud"), "libvirt's save of a QEMU migration stream", USE_BACKEND_FILE },
	{ MAGIC("KDUMP   "), "a kdump core", USE_BACKEND_FILE },
	{ MAGIC("makedumpfile"), "a kdump core", USE_BACKEND_FILE },
};

static bool starts_with(const uint8_t *head, size_t len, const char *magic, size_t magic_len)
{
	return len >= magic_len && memcmp(head, magic, magic_len) == 0;
}

bool sniff_is_zstd(const uint8_t *head, size_t len)
{
	uint64_t magic = len >= 4 ? load_le(head, 4) : 0;

	return magic == ZSTD_MAGICNUMBER ||
	       (magic & ZSTD_MAGIC_SKIPPABLE_MASK) == ZSTD_MAGIC_SKIPPABLE_START;
}

static bool is_bzip2(const uint8_t *head, size_t len)
{
	return len >= 4 && starts_with(head, len, MAGIC("BZh")) &&
	       (starts_with(head + 4, len - 4, MAGIC("1AY&SY")) ||
		starts_with(head + 4, len - 4, MAGIC("\x17rE8P\x90")));
}

/* It has no magic: the usual properties, a dictionary of 2^16 bytes or a multiple, and no size. */
static bool is_lzma(const uint8_t *head, size_t len)
{
	return len >= 13 && starts_with(head, len, MAGIC("\x5d\0\0")) &&
	       load_le(head + 5, 8) == UINT64_MAX;
}

static bool is_elf_core(const uint8_t *head, size_t len)
{
	return len >= EI_NIDENT + 2 && starts_with(head, len, ELFMAG, SELFMAG) &&
	       load_le(head + EI_NIDENT, 2) ==
		       (head[EI_DATA] == ELFDATA2MSB ? ET_CORE << 8 : ET_CORE);
}

static bool is_vdi(const uint8_t *head, size_t len)
{
	return len >= 68 && load_le(head + 64, 4) == 0xbeda107f;
}

/* The oldest tar has no magic. All hold, in octal, the sum of a header with blanks in its place. */
static bool is_tar(const uint8_t *head, size_t len)
{
	enum {
		HEADER_BYTES = 512,
		SUM_AT = 148,
		SUM_BYTES = 8
	};
	char stated[SUM_BYTES + 1] = "";
	unsigned long sum = 0;

	if (len < HEADER_BYTES)
		return false;
	for (size_t i = 0; i < HEADER_BYTES; i++)
		sum += i >= SUM_AT && i < SUM_AT + SUM_BYTES ? ' ' : head[i];
	memcpy(stated, head + SUM_AT, SUM_BYTES);
	return strtoul(stated, NULL, 8) == sum;
}

static int refuse(const char *name, const char *what, const char *fix, struct layerfs_error *err)
{
	return error_set(
		err, -EINVAL,
		"%s is %s, not flat memory; %s, or pass --raw to store these bytes as they are",
		name, what, fix);
}

int sniff_check_memory(const uint8_t *head, size_t len, const char *name, struct layerfs_error *err)
{
	for (size_t i = 0; i < ARRAY_SIZE(formats); i++)
		if (starts_with(head, len, formats[i].magic, formats[i].len))
			return refuse(name, formats[i].what, formats[i].fix, err);
	if (is_bzip2(head, len))
		return refuse(name, "compressed with bzip2", PIPE_FROM("bzip2 -dc"), err);
	if (is_lzma(head, len))
		return refuse(name, "compressed with lzma", PIPE_FROM("xz -dc"), err);
	if (is_tar(head, len))
		return refuse(name, "a tar archive", UNPACK, err);
	if (is_vdi(head, len))
		return refuse(name, "a VDI disk image", ADD_AS_DISK, err);
	if (is_elf_core(head, len))
		return refuse(name, "an ELF core", USE_BACKEND_FILE, err);
	if (sniff_is_zstd(head, len))
		return refuse(name, "compressed with zstd", PIPE_FROM("zstd -dc"), err);
	return 0;
}
