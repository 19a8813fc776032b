# usage: cmake -DROOT=FOLDER -DFILES=A;B -DOUTPUT=FILE -P EmbedSources.cmake
#
# Writes the definition of kernel_sources(), which cuda/runtime/sources.h declares.
set(entries "")
foreach(file ${FILES})
  file(READ "${file}" text)
  file(RELATIVE_PATH name "${ROOT}" "${file}")
  string(APPEND entries "{\"heddle/${name}\", R\"heddle(${text})heddle\"},\n")
endforeach()
file(WRITE "${OUTPUT}" "#include <heddle/cuda/runtime/sources.h>
std::span<const heddle::cuda::SourceFile> heddle::cuda::kernel_sources() {
static constexpr SourceFile kFiles[] = {\n${entries}};
return kFiles;
}\n")
